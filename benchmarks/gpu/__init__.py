"""The GPU check and benchmark. It needs only the base install."""
