from taskzoo.cli.check import main

if __name__ == "__main__":
    main()
