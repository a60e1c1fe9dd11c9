"""The steps that annotate a finished group: the judge, the teacher, then the advantages and the summary."""
