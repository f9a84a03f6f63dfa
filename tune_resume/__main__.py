from tune_resume.cli import main

raise SystemExit(main())
