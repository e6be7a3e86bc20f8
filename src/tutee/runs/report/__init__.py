"""report.html: one offline file, made from what is in a run's folder."""
