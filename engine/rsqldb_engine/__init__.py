"""RStreams: the stream engine. It knows no SQL."""
