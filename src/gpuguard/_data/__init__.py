"""Which sample holds a bad value: traced from a finding, or audited in a whole dataset."""
