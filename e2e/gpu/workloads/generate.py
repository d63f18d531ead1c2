"""Generates text with a small transformers model that has seeded random weights."""

import torch
from talk import conclude, digest
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=4096, hidden_size=256, intermediate_size=768, num_hidden_layers=4, num_attention_heads=4
)
model = LlamaForCausalLM(config).to("cuda").eval()
prompt = torch.randint(3, config.vocab_size, (2, 16), device="cuda")
output = model.generate(
    prompt,
    attention_mask=torch.ones_like(prompt),
    min_new_tokens=24,
    max_new_tokens=24,
    do_sample=False,
    pad_token_id=0,
    output_logits=True,
    return_dict_in_generate=True,
)
conclude(digest=digest(output.sequences.cpu().numpy(), torch.stack(output.logits).cpu().numpy()))
