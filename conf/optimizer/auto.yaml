# Muon for a new model, and AdamW for a pretrained one. To go on from a run that used Muon, it is Muon again.
defaults:
  - muon
  - _self_

name: auto
