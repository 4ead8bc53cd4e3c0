"""All that explains a finding, and every guess. No detector imports it, and a healthy job does not load it."""
