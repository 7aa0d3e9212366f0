from shardtune.cli import main

main()
