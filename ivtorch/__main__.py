from ivtorch.cli import main

main()
