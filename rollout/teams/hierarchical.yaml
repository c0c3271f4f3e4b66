members:
  - name: mathematician
    prompt: |-
      You are the mathematician of a team. Solve this problem your way.

      {question}
      {instruction}
  - name: scientist
    prompt: |-
      You are the scientist of a team. Solve this problem your way.

      {question}
      {instruction}
  - name: programmer
    prompt: |-
      You are the programmer of a team. Solve this problem your way.

      {question}
      {instruction}
  - name: summariser
    prompt: |-
      {notes}

      {question}
      {instruction}
