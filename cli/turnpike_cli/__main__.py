from turnpike_cli.main import main

main()
