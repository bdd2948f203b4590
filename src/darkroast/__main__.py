from darkroast.cli import main

main()
