"""Fixed point, identities, randomness, key agreement, masks, tags, secret sharing and CKKS."""
