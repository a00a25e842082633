# A log-likelihood task: which of three endings does the model find likeliest?
task: facts
dataset_path: json
dataset_kwargs:
  data_files: examples/evals/facts.jsonl
test_split: train
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
