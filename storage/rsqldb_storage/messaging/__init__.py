"""Consumer groups, delayed messages and transactional messages, implemented once for all storage engines."""
