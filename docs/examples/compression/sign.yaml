# A codec of your own for contributions, with error feedback, and int4 for updates.
_target_: ideas.SignCodec
block: 64
error_feedback: 0.9
download: int4
