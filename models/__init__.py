"""The definitions that ship with Juggler. They are installed as `stream_app.presets`."""
