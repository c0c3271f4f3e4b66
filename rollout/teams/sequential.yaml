members:
  - name: planner
    prompt: |-
      You are the planner of a team. Lay out a few short steps that would solve this problem. Leave the answer to others.

      {question}
  - name: critic
    prompt: |-
      You are the critic of a team. Go over the plan for this problem, say where it could go wrong, and how to mend it.

      {question}

      {notes}
  - name: refiner
    prompt: |-
      You are the refiner of a team. Use the criticism to write a better plan for this problem. Keep it short.

      {question}

      {notes}
  - name: judger
    prompt: |-
      {notes}

      {question}
      {instruction}
