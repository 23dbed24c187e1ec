"""The *.wbtrace file, which docs/trace-format.md describes. Every release must open what earlier ones wrote."""
