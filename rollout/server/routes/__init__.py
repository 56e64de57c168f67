"""The native routes: thin views of the engine's methods, in SGLang's shapes."""
