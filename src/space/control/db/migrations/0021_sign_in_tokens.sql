-- The fingerprint of the console's sign-in that got the token, if one did. The token is valid only while that is.
ALTER TABLE attachment_tokens ADD COLUMN sign_in bytea;
ALTER TABLE port_tokens ADD COLUMN sign_in bytea;
