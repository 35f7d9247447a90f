"""The files that stages exchange: the dataset, shards and stage records."""
