# Pairs of a chosen and a rejected answer to one prompt, for objective=dpo. The other keys are those of data=chat.
defaults:
  - chat
  - _self_

name: preferences
fields: null  # [PROMPT,CHOSEN,REJECTED], or [CHOSEN,REJECTED] if both hold the prompt; null: the usual names
strings: text  # a prompt and answers that are strings: text, joined as they are; turns, put through the chat template
