"""`python -m vkinfer` is `vkinfer`."""

from vkinfer.cli import main

if __name__ == "__main__":
    main()
