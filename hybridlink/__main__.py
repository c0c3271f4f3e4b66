from hybridlink.cli import main

main()
