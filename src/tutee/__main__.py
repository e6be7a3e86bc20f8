"""`python -m tutee`, which is how torchrun starts it."""

from tutee.cli.main import main

if __name__ == "__main__":
    main()
