# Three rented machines with a 24 GB card each. The price is an example: put in your own.
defaults:
  - fleet
  - _self_

pools:
  cards: {count: 3, accelerator: rtx4090-1, hosts: [], price_per_hour: 0.4}
