"""WGSL kernel packages: templates, a manifest of variants, test cases and benchmark cases."""
