# SimPO (arXiv 2405.14734), which compares the answers' mean log-probabilities, and so needs no reference.
_target_: ideas.SimPO
reference: false
beta: 2.0
margin: 1.0
