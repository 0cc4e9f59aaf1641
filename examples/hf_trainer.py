"""Hugging Face's Trainer with a silent bug: a metric rescales, through .data, what softmax has saved.

    vprof run examples/hf_trainer.py

The program ends without an error, having trained on wrong gradients. It knows nothing of torch_vprof.
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class BrierTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = torch.nn.functional.one_hot(inputs["labels"], 2)
        probabilities = model(input_ids=inputs["input_ids"]).logits.softmax(-1)
        loss = (probabilities - targets).square().mean()
        percent = probabilities.data.mul_(100)
        self.log({"confidence": percent.max().item()})
        return loss


def main():
    config = BertConfig(vocab_size=100, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    rows = [{"input_ids": torch.randint(100, (8,)), "labels": row % 2} for row in range(32)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=4, save_strategy="no", report_to="none", disable_tqdm=True
        )
        BrierTrainer(BertForSequenceClassification(config), arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
