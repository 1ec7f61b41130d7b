from diloco_cli.cli.main import main

main()
