import runpy


def test_load_checkpoint_shows_the_crash_and_the_cure(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "examples/load_checkpoint.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "Cannot copy out of meta tensor" in output
    assert "Same output as the trained model: True" in output
    assert "init='guidance_in'" in output
