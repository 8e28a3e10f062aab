"""This package is the proxy of `treeplay record`, which writes the requests it relays as a trace.

Two processes share the work, so that no request waits for hashing or for the disk. In the proxy,
`proxy.py` is the outline, `relay.py` passes the bytes, `tap.py` copies them, and `writer_link.py`
hands the copies over as `events.py` defines. In the writer, `writer.py` is the loop and `lines.py`
builds each line.
"""
