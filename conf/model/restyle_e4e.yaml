# @task inversion
# ReStyle whose heads are combined and trained as e4e's are.
defaults: [restyle]

name: restyle_e4e
deltas: true
