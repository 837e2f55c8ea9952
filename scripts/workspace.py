from taskzoo.cli.workspace import main

if __name__ == "__main__":
    main()
