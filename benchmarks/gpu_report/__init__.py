"""`make gpu-report`: checks and times taskzoo on this machine's GPU, and writes one Markdown file."""
