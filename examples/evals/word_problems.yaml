# A generation task in gsm8k's form. Run lm-eval from the repository's root.
task: word_problems
dataset_path: json
dataset_kwargs:
  data_files: examples/evals/word_problems.jsonl
test_split: train
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
num_fewshot: 1
fewshot_config:
  sampler: first_n
  samples:
    - question: Omar has 5 stamps and is given 3 more. How many stamps does he have?
      answer: "Omar has 5 + 3 = 8 stamps.\n#### 8"
generation_kwargs:
  until: ["Question:", "\n\n"]
  do_sample: false
  temperature: 0
  max_gen_toks: 32
filter_list:
  - name: final-number
    filter:
      - function: regex
        regex_pattern: "#### (-?[0-9]+)"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: ["(?s).*#### "]
