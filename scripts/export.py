from taskzoo.cli.export import main

if __name__ == "__main__":
    main()
