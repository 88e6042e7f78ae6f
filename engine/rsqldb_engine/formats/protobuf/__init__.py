"""Protocol Buffers, one message of a schema in each message of a topic. `ptars` converts batches to and from Arrow."""

SCHEMA_OPTION = "protobuf.schema"
MESSAGE_OPTION = "protobuf.message-class-name"
