"""The private names of Hugging Face's Trainer."""

#: The methods that get a batch before the Trainer's own code has moved it.
TRAINERS_MOVERS = (
    *("get_batch_samples", "training_step", "prediction_step", "evaluation_loop"),
    *("_prepare_inputs", "_prepare_input"),
)
