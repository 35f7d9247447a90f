"""The inference path: decode, detect, align, embed, head and decision rule, and its scheduler.

A task is a picklable function from a `Runner` and a chunk of inputs to one result per input. It
holds no model, so the same task runs on a thread, in a worker process or in a server process.
"""
