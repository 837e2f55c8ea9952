from taskzoo.cli.fetch import main

if __name__ == "__main__":
    main()
