"""What a compliance review asks for: forgetting, masking, encryption and an audit log."""
