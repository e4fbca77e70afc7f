"""A pytest plugin that counts the kernels that Triton would compile for the tests it interprets.

python -m pytest -p tests.support.count_compilations -k triton-interpreted
"""

from collections import Counter

import pytest

_seen = set()


@pytest.fixture(autouse=True, scope="session")
def _note_launches():
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, create_function_from_signature

    launch, backend = InterpretedFunction.run, make_backend(GPUTarget("cuda", 90, 32))

    def types(x):
        if isinstance(x, tuple):
            return tuple(map(types, x))
        return str(x.dtype) if isinstance(x, tl.tensor) else x

    def note_and_launch(self, *arguments, **options):
        if isinstance(arguments[0], tl.tensor):  # From `triton_launch`, which has stated the types.
            key = types(arguments)
        else:
            real = JITFunction(self.fn, **self.kwargs)
            bind = create_function_from_signature(real.signature, real.params, backend)
            key = str(bind(*arguments, **options)[1])
        _seen.add((self.__name__, key))
        return launch(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", note_and_launch)
        yield


def pytest_terminal_summary(terminalreporter):
    counts = Counter(name for name, _ in _seen)
    terminalreporter.write_line(f"Triton would compile {len(_seen)} kernels: {dict(counts)}")
