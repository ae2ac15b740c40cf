"""`python -m stream_app` is the `juggler` command."""

from stream_app.cli import main

if __name__ == "__main__":
    main(prog_name="juggler")
