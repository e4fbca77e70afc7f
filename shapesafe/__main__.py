"""Makes `python -m shapesafe` do what the `shapesafe` command does."""

from _shapesafe_run import main

if __name__ == "__main__":
    raise SystemExit(main())
