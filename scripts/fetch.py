# Hydra's tab completion works only for a script that mentions @hydra.main.
from taskzoo.cli.fetch import main

if __name__ == "__main__":
    main()
