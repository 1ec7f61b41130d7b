# Predict each next token. With data=chat, only the assistant's tokens count.
name: next_token
