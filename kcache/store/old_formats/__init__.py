"""The only code that knows what earlier releases have stored. It reads, and never writes that.

entries.py decodes their files, faults.py says which of those may be wrong, and index.py takes over
their counts. A hit on a new entry imports none of them.
"""

# The buckets in which releases up to 0.3.0 kept a tool's entries, and a framework's.
ENTRIES, ARTIFACTS = "v1", "artifacts-v1"
BUCKETS = (ENTRIES, ARTIFACTS)
