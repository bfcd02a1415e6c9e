from space.cli.main import main

main()
