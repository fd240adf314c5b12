"""Whether an asset's record can bear a prediction. docs/models.md gives the measurements behind the rules."""
