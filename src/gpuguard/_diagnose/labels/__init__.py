"""The likely cause of bad class labels, for a finding and for an audit alike."""
