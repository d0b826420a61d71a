# Extracts fields from CVs. See docs/reference/profiles.md.
#
#   roost serve examples/cvs/models.yaml --detach
#   roost corpus cv examples/cvs/documents --out fields.jsonl
#
# The CVs in documents/ are model-written. Their people, employers and addresses do not exist.
models:
  # Small enough for any machine, and often wrong. Use a larger model for real work.
  smol:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    quantize: q8_0
    device: any
    context: 4096

profiles:
  cv:
    model: smol
    system: >-
      The user sends a CV. Reply with JSON that holds the person's name, email address, city,
      job title and skills, copied exactly from the CV.
    json_schema:
      type: object
      additionalProperties: false
      required: [name, email, city, title, skills]
      properties:
        name: {type: string, maxLength: 40}
        email: {type: string, maxLength: 50}
        city: {type: string, maxLength: 30}
        title: {type: string, maxLength: 40}
        skills: {type: array, maxItems: 4, items: {type: string, maxLength: 24}}
    sampling: {temperature: 0}
    max_tokens: 384
    max_input_chars: 4000
