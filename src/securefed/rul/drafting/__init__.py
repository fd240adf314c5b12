"""`securefed init`: what the values in a site's files show of their meaning. A doubt stops it."""
